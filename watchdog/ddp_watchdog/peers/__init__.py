"""How the hosts of one job exchange evidence."""
