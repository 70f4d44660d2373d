-- Runs one file of cases, and prints what each gives. Tarantool and lycosa must print the same.
--
-- Usage: compare.lua FILE RELEASE [SEED], where RELEASE is the major release of the Tarantool that lycosa is held to.
-- A file calls `case(name, body)`, or `case3` for what only Tarantool 3 has or does so. It finds `seed` as a global.

local path, release = arg[1], tonumber(arg[2])

local function is_error(value)
    return type(value) == 'cdata' and value ~= nil and require('ffi').istype('struct error', value)
end

-- The releases word their errors differently, so only the third is held to its text.
local function describe_error(raised)
    if release < 3 then
        local has_code = is_error(raised) and raised.type == 'ClientError' and raised.code > 1
        return has_code and 'error ' .. raised.code or 'error'
    end
    local text = tostring(raised):gsub('[%w_/.-]+%.lua:%d+: ', '')
    return is_error(raised) and ('error %s %d %q'):format(raised.type, raised.code, text) or ('error %q'):format(text)
end

-- This uses none of the modules that are being compared.
local function describe(value, depth)
    if is_error(value) then
        return describe_error(value)
    elseif type(value) == 'cdata' and box.tuple.is(value) then
        return 'tuple' .. describe(value:totable(), depth)
    elseif type(value) == 'cdata' then
        return value == nil and 'NULL' or '<' .. tostring(value) .. '>'
    elseif type(value) == 'string' then
        return (('%q'):format(value):gsub('[\128-\255]', function(byte) return '\\' .. byte:byte() end))
    elseif type(value) == 'number' then
        return ('%.17g'):format(value)
    elseif type(value) ~= 'table' then
        return (type(value) == 'boolean' or value == nil) and tostring(value) or type(value)
    elseif depth > 8 then
        return '...'
    end
    local members = {}
    for key, member in pairs(value) do
        table.insert(members, describe(key, depth + 1) .. '=' .. describe(member, depth + 1))
    end
    table.sort(members)
    return '{' .. table.concat(members, ', ') .. '}'
end

local function outcome(is_done, ...)
    if not is_done then
        return describe_error((...))
    end
    local values = {}
    for position = 1, select('#', ...) do
        values[position] = describe((select(position, ...)), 0)
    end
    return table.concat(values, ', ')
end

local helpers = {seed = tonumber(arg[3]), release = release}

-- Gives what a call returns or raises as text, so that one case can hold several that fail.
function helpers.try(...)
    return outcome(pcall(...))
end

function helpers.case(name, body)
    io.stdout:write(name, ': ', (outcome(pcall(body)):gsub('\n', 'n')), '\n')
    io.stdout:flush()
    if box.is_in_txn() then
        box.rollback()
    end
end

function helpers.case3(name, body)
    if release >= 3 then
        helpers.case(name, body)
    end
end

for name, helper in pairs(helpers) do
    rawset(_G, name, helper)
end

box.cfg({log = 'node.log', wal_mode = 'write'})
dofile(path)
io.stdout:write('the end\n')
os.exit(0)
