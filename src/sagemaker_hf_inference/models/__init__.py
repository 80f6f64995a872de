"""From a folder, an archive or a Hub id to a checked local folder."""
