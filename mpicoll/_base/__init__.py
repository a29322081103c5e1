"""What every layer needs: any input as an array, pieces of an axis, ranks and source lines."""
