_registered = []
register_cache_provider = _registered.append
_get_cache_providers = _registered.copy


class CacheProvider:
    pass
