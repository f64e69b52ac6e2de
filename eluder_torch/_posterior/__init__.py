"""The one growing factor of K + noise·I, in its n×n and d×d forms."""
