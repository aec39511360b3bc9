"""The intermediate representation (IR) of a step, which the compiling back ends lower."""
