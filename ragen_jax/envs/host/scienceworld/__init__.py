"""ScienceWorld (Wang et al. 2022), on the simulator that its package carries."""
