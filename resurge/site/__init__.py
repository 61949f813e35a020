"""Holds the admin's tools: install, uninstall, the doctor, the drill and evacuations."""
