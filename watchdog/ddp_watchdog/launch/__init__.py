"""What a job learns from its flags, its variables, its launcher and SLURM."""
