"""`resurge doctor`: the installation, the daemons, and the settings that recovery depends on."""
