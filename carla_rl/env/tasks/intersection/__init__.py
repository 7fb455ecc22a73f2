"""The intersection: several learning cars cross a junction without lights. It is drawn as a route is."""
