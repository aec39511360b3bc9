"""Schedule recorded operations on threads, lower them to an execution plan, and execute it."""
