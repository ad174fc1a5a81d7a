"""The Nexmark benchmark's queries over a made-up auction site. `job.py` runs any of them."""
