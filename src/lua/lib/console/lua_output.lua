-- The console's other format, in which values are shown as Lua.

local native = ...

local MAX_DEPTH = 64

local KEYWORDS = {}
for word in ([[and break do else elseif end false for function goto if in local nil not or repeat return then true
    until while]]):gmatch('%a+') do
    KEYWORDS[word] = true
end

local function quote(text)
    return (('%q'):format(text):gsub('\\\n', '\\n'))
end

local show

-- `open` is the set of the tables around this one.
local function show_table(value, open, depth)
    if open[value] or depth > MAX_DEPTH then
        return 'nil'
    end
    open[value] = true
    local items, count = {}, 0
    for _ in pairs(value) do
        count = count + 1
    end
    for position, item in ipairs(count == #value and value or {}) do
        items[position] = show(item, open, depth + 1)
    end
    if #items ~= count then
        items = {}
        for key, item in pairs(value) do
            local is_name = type(key) == 'string' and key:find('^[%a_][%w_]*$') and not KEYWORDS[key]
            local label = is_name and key or '[' .. show(key, open, depth + 1) .. ']'
            table.insert(items, label .. ' = ' .. show(item, open, depth + 1))
        end
        table.sort(items)
    end
    open[value] = nil
    return '{' .. table.concat(items, ', ') .. '}'
end

function show(value, open, depth)
    local metatable = type(value) == 'table' and getmetatable(value)
    if type(metatable) == 'table' and type(metatable.__serialize) == 'function' then
        value = metatable.__serialize(value)
    elseif native.kind_of(value) == 'tuple' then
        value = value:totable()
    end
    local kind = type(value)
    if kind == 'table' then
        return show_table(value, open, depth)
    elseif kind == 'cdata' and value == nil then
        return 'box.NULL'
    elseif kind == 'nil' or kind == 'boolean' or kind == 'number' then
        return tostring(value)
    end
    return kind == 'cdata' and tostring(value):match('^(-?%d+)U?LL$') or quote(tostring(value))
end

-- It takes a list that has its length in `n`.
return function(values)
    local shown = {}
    for position = 1, values.n do
        shown[position] = show(values[position], {}, 0)
    end
    return table.concat(shown, ', ') .. ';'
end
