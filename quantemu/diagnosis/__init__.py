"""Why a dump differs from the golden."""
