"""What every op needs: argument checks, the choice of backend, and kernel launch."""
