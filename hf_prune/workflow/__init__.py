"""What commands and recipes share: prune, heal, evaluate and save a pretrained model."""
