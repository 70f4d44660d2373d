-- box.info, and the statistics beside it.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')

local PLAIN = {decode_save_metatables = false}

-- A script tests the fields that a link lacks against nil, so those must not be box.NULL.
local function without_nulls(value)
    for key, member in pairs(type(value) == 'table' and value or {}) do
        if without_nulls(member) == nil then
            value[key] = nil
        end
    end
    return value
end

local function callable(fields)
    return setmetatable(fields, {__call = function(self) return self.replicas or self end})
end

local function memory(status)
    return {lua = native.lua_memory()[1], data = status.memtx.used, index = 0, cache = 0, net = 0, tx = 0}
end

local function status()
    if not native.brief_status() then
        local state = import('box/cfg').is_called and 'loading' or 'unconfigured'
        return {status = state, ro = true, version = runtime.globals._TARANTOOL, package = 'lycosa', replication = {}, vclock = {}}
    end
    local all = without_nulls(native.decode(native.status(), 1, PLAIN))
    all.config = import('config'):info('v2')
    all.vclock = setmetatable(all.vclock, runtime.map_mt)
    all.replication = setmetatable(all.replication, runtime.map_mt)
    all.gc, all.replication_anon, all.memory = callable(all.gc), callable(all.replication_anon), callable(memory(all))
    return all
end

local BRIEF = {status = true, ro = true, ro_reason = true, id = true, uuid = true, lsn = true}

local info = setmetatable({}, {
    __call = status,
    __serialize = status,
    __index = function(_, key)
        return (BRIEF[key] and native.brief_status() or status())[key]
    end,
})

-- The rates are of the time since an earlier call, up to 5 seconds or more ago.
local RATE_PERIOD = 5
local samples = {{time = native.clock(1), requests = {}}}

local function requests()
    local now, counts = {time = native.clock(1), requests = status().stat.requests}, {}
    if now.time - samples[#samples].time >= RATE_PERIOD then
        samples = {samples[#samples], now}
    end
    for kind, total in pairs(now.requests) do
        local rate = (total - (samples[1].requests[kind] or 0)) / math.max(now.time - samples[1].time, 1)
        counts[kind:upper()] = {total = total, rps = math.floor(rate)}
    end
    return counts
end

local function net()
    return {CONNECTIONS = {current = status().stat.connections}}
end

local function statistics(read, members)
    return setmetatable(members, {__call = read, __serialize = read, __index = function(_, key) return read()[key] end})
end

local function slab_info()
    local memtx = status().memtx
    local function share(part, whole) return ('%.2f%%'):format(100 * tonumber(part) / math.max(tonumber(whole), 1)) end
    return {
        quota_size = memtx.limit, quota_used = memtx.used, quota_used_ratio = share(memtx.used, memtx.limit),
        arena_size = memtx.limit, arena_used = memtx.used, arena_used_ratio = share(memtx.used, memtx.limit),
        items_size = memtx.limit, items_used = memtx.used, items_used_ratio = share(memtx.used, memtx.limit),
    }
end

local function runtime_info()
    local used, limit = unpack(native.lua_memory())
    return {lua = used, used = used, maxalloc = limit, tuple = 0}
end

local function reset()
    errors.raise(errors.codes.UNSUPPORTED, 'lycosa', 'resetting its counters, which the metrics share')
end

return {
    info = info,
    stat = statistics(requests, {net = statistics(net, {}), reset = reset}),
    slab = {info = slab_info},
    runtime = {info = runtime_info},
}
