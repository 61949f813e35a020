"""How the launchers of a job find each other, elect a leader and notice a lost node."""
