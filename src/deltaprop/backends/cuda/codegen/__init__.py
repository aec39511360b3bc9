"""Generate Triton source. As in Triton, a "program" here is one thread block of a launch grid."""
