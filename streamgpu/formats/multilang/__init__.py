"""Storm's multilang protocol: JSON messages over a subprocess's standard input and output."""
