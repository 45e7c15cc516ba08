"""A site's `usage_dir`: what runs tell its admins. Every user may read it, so nothing private goes there."""
