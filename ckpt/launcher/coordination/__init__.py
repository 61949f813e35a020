"""How the launchers of a job find each other and talk."""
