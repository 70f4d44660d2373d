-- The additions to os.
--
-- Other threads read the process's environment, so it never changes. What a script sets is kept here, and given to children.

local native, import = ...
local public = import('runtime').globals.os

-- A variable that has been removed is false.
local changes = {}

local additions = {}

function additions.getenv(name)
    if changes[name] == nil then
        return os.getenv(name)
    end
    return changes[name] or nil
end

function additions.setenv(name, value)
    if type(name) ~= 'string' or not name:find('^[^=%z]+$') or value ~= nil and (type(value) ~= 'string' or value:find('%z')) then
        error('Usage: os.setenv(name[, value])', 2)
    end
    changes[name] = value ~= nil and value
end

function additions.environ()
    local all = {}
    for _, pair in ipairs(native.environment()) do
        all[pair[1]] = pair[2]
    end
    for name, value in pairs(changes) do
        all[name] = value or nil
    end
    return all
end

-- Only the fiber waits. As in Lua 5.1, the result is that of system(3).
function additions.execute(command)
    if command == nil then
        return 1
    end
    local child = import('popen').new({command}, {shell = true})
    if not child then
        return -1
    end
    child:wait()
    local status = child._wait_status
    child:close()
    return status
end

for name, member in pairs(additions) do
    public[name] = member
end

return additions
