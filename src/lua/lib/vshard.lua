-- The module `vshard`, as far as a router's code uses it. The node's own router does the work.

local native, import = ...
local runtime = import('runtime')
local NULL = runtime.NULL

local function message_of(failure)
    return failure.str or failure.message
end
local error_mt = {__tostring = message_of, __serialize = 'map'}

local function with_text(failure)
    if type(failure) == 'table' and message_of(failure) then
        setmetatable(failure, error_mt)
    end
end

-- Gives a Lua function for one of the router's. Its second result is an error, or a list of them.
local function routed(name)
    return function(...)
        local count, arguments = select('#', ...), {...}
        for position = 1, count do
            if arguments[position] == nil then
                arguments[position] = NULL
            end
        end
        local results = native.decode(native.router_call(name, native.encode(setmetatable(arguments, runtime.array_mt))))
        count = #results
        for position = 1, count do
            if results[position] == nil then
                results[position] = nil
            end
        end
        with_text(results[2])
        for _, failure in ipairs(type(results[2]) == 'table' and results[2] or {}) do
            with_text(failure)
        end
        return unpack(results, 1, count)
    end
end

local router = {}

for name in ([[call callrw callro callre callbro callbre map_callrw bootstrap bucket_id bucket_id_strcrc32
        bucket_id_mpcrc32 bucket_count info buckets_info discovery_wakeup]]):gmatch('%S+') do
    router[name] = routed('vshard.router.' .. name)
end

local configure, call_set, set_of = routed('vshard.router.cfg'), routed('vshard.router.call_set'), routed('vshard.router.route')

-- As in vshard, it also starts the node, with the options that are not about sharding.
function router.cfg(options)
    local box = runtime.globals.box
    if type(box.cfg) == 'function' then
        local own = {}
        for name, value in pairs(options) do
            own[name] = not native.is_sharding_option(name) and value or nil
        end
        box.cfg(own)
    end
    configure(options)
end

local replicaset = {}
for method, mode in pairs({call = 'write', callrw = 'write', callro = 'read', callbro = 'read', callre = 'read', callbre = 'read'}) do
    replicaset[method] = function(self, name, arguments, options)
        return call_set(self.id, mode, name, arguments, options)
    end
end

local function replicaset_of(id)
    return setmetatable({id = id, uuid = id, name = id}, {__index = replicaset})
end

function router.route(bucket)
    local id, failure = set_of(bucket)
    return id and replicaset_of(id), failure
end

function router.routeall()
    local all = {}
    for id in pairs(router.info().replicasets) do
        all[id] = replicaset_of(id)
    end
    return all
end

-- vshard's routers are objects too, of which this one is the only.
router.static = setmetatable({}, {__index = function(_, name)
    return router[name] and function(_, ...) return router[name](...) end
end})

local storage = setmetatable({}, {__index = function(_, name)
    error(("lycosa has no vshard.storage.%s in Lua; give a storage the option 'sharding', see docs/sharding.md"):format(name), 2)
end})

return setmetatable({router = router, storage = storage}, {__index = {routed = routed}})
