"""One module for each protocol, with its structs, routes, translation and errors. `server/routes.py` finds them."""
