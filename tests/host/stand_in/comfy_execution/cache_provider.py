_registered = []
register_cache_provider = _registered.append
unregister_cache_provider = _registered.remove
_get_cache_providers = _registered.copy


class CacheProvider:
    pass
