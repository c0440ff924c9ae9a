"""The Slurm executor, which submits through submitit."""
