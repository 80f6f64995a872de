"""The processes that run the handler: our own, or those of Multi Model Server, behind one interface."""
