"""Holds the admin's tools: install, uninstall, the doctor and the drill."""
