"""The methods that FedeKD is compared with. Most build on `fedavg`, which users subclass too."""
