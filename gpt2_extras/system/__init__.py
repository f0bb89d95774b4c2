"""The machine around the model: atomic files, the console, hosts and chips, and the debugger."""
