"""The compiler process. Nothing else imports this package.

Numba lives here alone: a warm start never pays for importing it, compiling never holds the job's GIL, and the
process-wide settings and patches that we need never touch a user's own use of Numba.
"""
