"""The command line: one module per subcommand, which parses arguments, calls the API and prints the result."""
