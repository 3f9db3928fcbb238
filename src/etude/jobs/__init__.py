"""What the commands do, from settings to a result. The quickest checks come first, and the model loads last."""
