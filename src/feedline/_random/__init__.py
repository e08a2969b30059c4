"""Seeds, permutations, random generators and samplers."""
