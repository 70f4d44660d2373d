-- Sequences.

local native, import = ...
local errors = import('box/error')
local arguments = import('box/arguments')
local system = import('box/system')
local objects = import('box/objects')
local int64 = import('ffi').typeof('int64_t')
local codes = errors.codes

local LARGEST = 9223372036854775807LL
local OPTIONS = {
    if_not_exists = 'boolean', name = 'string', step = 'number', min = 'number', max = 'number', start = 'number', cache = 'number',
    cycle = 'boolean',
}
local FIELDS = {'id', 'uid', 'name', 'step', 'min', 'max', 'start', 'cache', 'cycle'}

local sequence = {}
local Sequence = {}
sequence.metatable = {__index = Sequence}

function sequence.describe(row)
    local fields = {}
    for position, name in ipairs(FIELDS) do
        -- The codec makes a large positive integer unsigned.
        fields[name] = type(row[position]) == 'cdata' and int64(row[position]) or row[position]
    end
    return fields
end

local function row_of(fields, changes)
    local row = {}
    for position, name in ipairs(FIELDS) do
        row[position] = changes[name]
        if changes[name] == nil then
            row[position] = fields[name]
        end
    end
    return row
end

local function find(key)
    return objects.sequences[key] or errors.raise(codes.NO_SUCH_SEQUENCE, key)
end

function sequence.create(name, options)
    arguments.check(name, 'name', 'string')
    options = arguments.options(options, OPTIONS)
    if objects.sequences[name] then
        return options.if_not_exists and objects.sequences[name] or errors.raise(codes.SEQUENCE_EXISTS, name), 'not created'
    end
    local step, first = options.step or 1, native.last_id(system.sequence.id) + 1
    local defaults = {
        id = system.next_id(system.vsequence, first), uid = system.euid(), name = name, step = step, cache = 0, cycle = false,
        min = step > 0 and 1 or -LARGEST - 1, max = step > 0 and LARGEST or -1,
    }
    defaults.start = step > 0 and (options.min or defaults.min) or options.max or defaults.max
    system.sequence:insert(row_of(defaults, options))
    return objects.sequences[name]
end

function sequence.alter(key, options)
    system.sequence:replace(row_of(find(key), arguments.options(options, OPTIONS)))
end

function sequence.drop(key, options)
    if arguments.options(options, {if_exists = 'boolean'}).if_exists and not objects.sequences[key] then
        return
    end
    local id = find(key).id
    system.atomically(function()
        system.revoke_all('sequence', id)
        system.sequence_data:delete({id})
        system.sequence:delete({id})
    end)
end

function Sequence:next()
    local value = native.sequence_value(self.id, true)
    native.write_sequence(self.id, value)
    return value
end

function Sequence:current()
    return int64(native.sequence_value(self.id, false) or errors.raise(codes.SEQUENCE_NOT_STARTED, self.name))
end

function Sequence:set(value)
    native.write_sequence(self.id, value ~= nil and value or errors.illegal('Usage: sequence:set(value)'))
end

function Sequence:reset()
    native.write_sequence(self.id, nil)
end

function Sequence:alter(options)
    sequence.alter(self.id, options)
end

function Sequence:drop()
    sequence.drop(self.id)
end

return sequence
