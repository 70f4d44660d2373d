-- The module config: reading Tarantool 3's file, and applying it again.

local native, import = ...
local runtime = import('runtime')
local code = import('config/code')

local Config = {}
local config = setmetatable({}, {__index = Config, __tostring = function() return 'config' end})

local function check(self, method)
    if self ~= config then
        error(('Use config:%s(...) instead of config.%s(...)'):format(method, method), 3)
    end
end

local function decoded(bytes)
    return (native.decode(bytes))
end

local function name_in(options)
    return options and options.instance or native.cluster_place()[1]
end

-- This has the node's own values, which an application may ask for at each call.
local cache = {}

-- Gives the tree of an instance's values, and the set of the paths that are keys.
local function values_of(name)
    local serial = native.cluster_serial()
    if cache.serial == serial and cache.name == name then
        return cache.tree, cache.keys
    end
    local tree, keys = {}, {}
    for _, entry in ipairs(decoded(native.cluster_values(name))) do
        local path, holder = entry[1]:split('.'), tree
        for position = 1, #path - 1 do
            holder[path[position]] = holder[path[position]] or {}
            holder = holder[path[position]]
        end
        keys[entry[1]] = true
        if entry[2] ~= nil then
            holder[path[#path]] = entry[2]
        end
    end
    cache = {serial = serial, name = name, tree = tree, keys = keys}
    return tree, keys
end

function Config:get(path, options)
    check(self, 'get')
    local value, keys = values_of(name_in(options))
    local walked, is_within_key = nil, false
    for _, step in ipairs(type(path) == 'table' and path or path and path ~= '' and path:split('.') or {}) do
        walked = walked and walked .. '.' .. step or tostring(step)
        value = type(value) == 'table' and value or {}
        value, is_within_key = value[step], is_within_key or keys[walked]
        if not is_within_key and value == nil then
            error(('[instance_config] %s: No such field in the schema'):format(walked), 0)
        end
    end
    return runtime.globals.table.deepcopy(value)
end

function Config:instances()
    check(self, 'instances')
    return decoded(native.cluster_instances())
end

function Config:instance_uri(kind, options)
    check(self, 'instance_uri')
    if kind ~= 'peer' and kind ~= 'sharding' then
        error(('Expected "peer" or "sharding", got %q'):format(tostring(kind)), 0)
    end
    local address = decoded(native.cluster_address(name_in(options), kind))
    for key, value in pairs(address ~= nil and address or {}) do
        address[key] = value ~= nil and value or nil
    end
    return address ~= nil and address or nil
end

function Config:info(version)
    check(self, 'info')
    local info = {status = 'uninitialized', alerts = {}, meta = version == 'v2' and {last = {}, active = {}} or {}}
    if native.cluster_serial() then
        local own = decoded(native.cluster_own())
        info.hierarchy = {group = own.group_name, replicaset = own.replicaset_name, instance = own.instance_name}
        info.status, info.alerts[1] = code.status()
    end
    return info
end

function Config:reload()
    check(self, 'reload')
    code.reload(native.cluster_reload)
end

return config
