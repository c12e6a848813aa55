"""The methods, one file each. They record facts, which the nodes put into words."""
