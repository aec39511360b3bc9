from deltaprop.backends.cpu.runtime.plan import CpuPlanPool


def force_new_plans(monkeypatch):
    """Make programs that are already cached build their plans again, so that patches of the runtime take effect."""
    acquire_plan = CpuPlanPool.acquire_plan
    release_plan = CpuPlanPool.release_plan
    new_pools = {}

    def get_new_pool(pool):
        return new_pools.setdefault(pool, CpuPlanPool(pool._operations, pool._dtype, pool._max_rows))

    monkeypatch.setattr(CpuPlanPool, "acquire_plan", lambda pool, *key: acquire_plan(get_new_pool(pool), *key))
    monkeypatch.setattr(CpuPlanPool, "release_plan", lambda pool, plan: release_plan(get_new_pool(pool), plan))
