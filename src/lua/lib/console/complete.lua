-- Completing a name such as box.space.users:sel. It runs none of the script's code.

local native, import = ...
local globals = import('runtime').globals

-- No more tables are followed along `__index`.
local MAX_ANCESTORS = 20

-- Gives the members of a table, with those that it inherits.
local function members(holder)
    local all = {}
    for _ = 1, MAX_ANCESTORS do
        if type(holder) == 'table' then
            for name, value in next, holder do
                if type(name) == 'string' and all[name] == nil and name:find('^[%a_][%w_]*$') then
                    all[name] = value
                end
            end
        end
        local metatable = not native.kind_of(holder) and getmetatable(holder)
        holder = type(metatable) == 'table' and rawget(metatable, '__index')
        if type(holder) ~= 'table' then
            break
        end
    end
    return all
end

local function common_prefix(first, last)
    local length = 0
    while length < #first and first:byte(length + 1) == last:byte(length + 1) do
        length = length + 1
    end
    return first:sub(1, length)
end

-- It completes the word from the offset `start` to `stop`. Gives what all the candidates begin with, and then each of them.
return function(line, start, stop)
    local path, begun = line:sub(start + 1, stop):match('^(.-)([%w_]*)$')
    local holder, found = globals, {}
    for name in path:gmatch('([^.:]*)[.:]') do
        holder = members(holder)[name]
    end
    for name, value in pairs(members(holder)) do
        local is_function = type(value) == 'function'
        if name:sub(1, #begun) == begun and (is_function or not path:find(':$')) then
            table.insert(found, path .. name .. (is_function and '(' or ''))
        end
    end
    if #found == 0 then
        return nil
    end
    table.sort(found)
    table.insert(found, 1, common_prefix(found[1], found[#found]))
    return found
end
