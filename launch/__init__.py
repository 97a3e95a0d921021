"""Command lines and presentation. Installed as `specjax_launch`, so imports are relative."""
