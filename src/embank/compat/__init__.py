"""Other libraries' interfaces over embank: `fbgemm` and `torchrec`. docs/migrating.md describes them."""
