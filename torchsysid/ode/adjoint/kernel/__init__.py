"""The reverse sweep, in the words of ``compiler.lanes`` and with the names of ``ode.kernel``."""
