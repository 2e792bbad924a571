"""Writers for the formats that `convert` produces. `registry` selects one by output type and format."""
