"""The tests of idle nodes, and `resurge burn-in`: preflight's trials, run as root."""
