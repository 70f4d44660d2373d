-- The module yaml. It turns a value into a flat list of nodes, and back. The natives write and read their text.

local native, import = ...
local runtime = import('runtime')
local ffi = import('ffi')
local find = string.find

local MAX_DEPTH, MAX_NODES, MAX_BYTES = 256, 1000000, 32 * 1024 * 1024
local ENCODE_USAGE = 'Usage: encode(object, {tag_prefix = <string>, tag_handle = <string>})'
local INVALID_NUMBER = 'number must not be NaN or Inf'

local WORDS = {['true'] = true, yes = true, ['false'] = false, no = false, null = runtime.NULL, ['~'] = runtime.NULL}
-- These are the values of `__serialize`, and how each is written.
local SHAPES = {
    seq = 'flow_sequence', sequence = 'sequence', array = 'sequence', map = 'flow_mapping', mapping = 'mapping',
}

local function is_finite(number)
    return number - number == 0
end

local function number_text(number, cfg)
    if number % 1 == 0 and number >= -2 ^ 63 and number < 2 ^ 64 then
        return string.format('%.0f', number == 0 and 0 or number)
    elseif is_finite(number) or cfg.encode_invalid_numbers then
        return native.number_text(ffi.new('double', number), cfg.encode_number_precision)
    end
    return cfg.encode_invalid_as_nil and 'null' or error(INVALID_NUMBER, 0)
end

local function string_kind(text, quotes_all)
    if quotes_all or type(WORDS[text]) ~= 'nil' or tonumber(text) then
        return 'quoted'
    end
    return find(text, '\n', 1, true) and 'literal' or 'plain'
end

local function serializer_of(value)
    local metatable = debug.getmetatable(value)
    if type(value) ~= 'cdata' then
        return metatable and rawget(metatable, '__serialize')
    end
    local is_indexable, serializer = pcall(function() return value.__serialize end)
    return is_indexable and type(serializer) == 'function' and serializer or nil
end

-- Gives the kind of a table's node, and its length if it is a sequence.
local function shape_of(value, hint, cfg)
    local count, max, has_other_keys = 0, 0, false
    for key in next, value do
        count = count + 1
        if type(key) == 'number' and key >= 1 and key % 1 == 0 then
            max = math.max(max, key)
        else
            has_other_keys = true
        end
    end
    local kind = hint ~= nil and (SHAPES[hint] or error('invalid __serialize value', 0))
    local is_sparse = cfg.encode_sparse_ratio > 0 and max > count * cfg.encode_sparse_ratio and max > cfg.encode_sparse_safe
    if not kind and is_sparse and not has_other_keys and not cfg.encode_sparse_convert then
        error('excessively sparse array', 0)
    end
    kind = kind or (has_other_keys or is_sparse) and 'mapping' or 'sequence'
    return kind, (kind == 'sequence' or kind == 'flow_sequence') and max
end

-- Its methods take `quotes_all`, which is true within the flow style.
local Writer = {}
Writer.__index = Writer

function Writer:add(kind, text)
    local node = {kind = kind, text = text}
    self.count, self.bytes = self.count + 1, self.bytes + (text and #text or 0)
    if self.count > MAX_NODES or self.bytes > MAX_BYTES then
        error(('yaml.encode takes at most %d nodes and %d bytes of text'):format(MAX_NODES, MAX_BYTES), 0)
    end
    self.nodes[self.count] = node
    return node
end

function Writer:table(value, hint, quotes_all, depth)
    local first = self.first_node[value]
    if first then
        first.is_shared = true
        self:add('alias').target = first
        return
    end
    local kind, len = shape_of(value, hint, self.cfg)
    quotes_all = quotes_all or kind == 'flow_sequence' or kind == 'flow_mapping'
    self.first_node[value] = self:add(kind)
    if len then
        for position = 1, len do
            self:value(rawget(value, position), quotes_all, depth + 1)
        end
    else
        for key, member in next, value do
            self:value(key, quotes_all or rawequal(key, ''), depth + 1)
            self:value(member, quotes_all, depth + 1)
        end
    end
    self:add(len and 'sequence_end' or 'mapping_end')
end

-- Tables, and whatever else says how it is serialized.
function Writer:object(value, quotes_all, depth)
    local serializer = self.cfg.encode_load_metatables and serializer_of(value) or nil
    if type(serializer) == 'function' then
        -- An object that occurs twice must give the same table twice, to get an alias.
        self.serialized[value] = self.serialized[value] or {(serializer(value))}
        local result = self.serialized[value][1]
        if type(value) ~= 'table' or not rawequal(result, value) then
            return self:value(result, quotes_all, depth + 1)
        end
        return self:table(value, nil, quotes_all, depth)
    elseif type(value) == 'table' then
        return self:table(value, serializer, quotes_all, depth)
    elseif self.cfg.encode_use_tostring then
        return self:value(tostring(value), quotes_all, depth)
    end
    self:add('plain', self.cfg.encode_invalid_as_nil and 'null' or error(("unsupported Lua type '%s'"):format(type(value)), 0))
end

function Writer:cdata(value, quotes_all, depth)
    local kind = native.kind_of(value)
    if kind == 'decimal' or kind == 'uuid' then
        self:add('plain', tostring(value))
    elseif kind == 'datetime' or kind == 'interval' or kind == 'error' then
        self:value(tostring(value), quotes_all, depth)
    elseif kind == 'varbinary' then
        self:add('binary', native.to_base64(native.bytes_of(value), true))
    elseif kind == 'tuple' then
        self.serialized[value] = self.serialized[value] or {native.tuple_fields(value)}
        self:table(self.serialized[value][1], 'seq', quotes_all, depth)
    elseif kind == 'object' then
        self:value((native.decode(native.bytes_of(value))), quotes_all, depth + 1)
    elseif ffi.istype('int64_t', value) or ffi.istype('uint64_t', value) then
        self:add('plain', string.match(tostring(value), '^%-?%d+'))
    elseif tonumber(value) then
        self:add('plain', number_text(tonumber(value), self.cfg))
    elseif ffi.istype('void *', value) and value == nil then
        self:add('plain', 'null')
    else
        self:object(value, quotes_all, depth)
    end
end

function Writer:value(value, quotes_all, depth)
    local kind = type(value)
    if depth > MAX_DEPTH then
        error(('yaml.encode takes at most %d levels of nesting'):format(MAX_DEPTH), 0)
    elseif kind == 'string' then
        self:add(string_kind(value, quotes_all), value)
    elseif kind == 'number' then
        self:add('plain', number_text(value, self.cfg))
    elseif kind == 'boolean' or kind == 'nil' then
        self:add('plain', kind == 'nil' and 'null' or tostring(value))
    elseif kind == 'cdata' then
        self:cdata(value, quotes_all, depth)
    else
        self:object(value, quotes_all, depth)
    end
end

local function nodes_of(value, cfg)
    local writer = setmetatable({cfg = cfg, nodes = {}, count = 0, bytes = 0, first_node = {}, serialized = {}}, Writer)
    writer:value(value, false, 0)
    local anchors = 0
    for _, node in ipairs(writer.nodes) do
        if node.is_shared then
            node.anchor, node.is_shared, anchors = tostring(anchors), nil, anchors + 1
        elseif node.target then
            node.anchor, node.target = node.target.anchor, nil
        end
    end
    return writer.nodes
end

-- An integer that is out of range becomes the nearest that is not.
local function integer_of(text)
    local digits = string.match(text, '^[-+]?%d+')
    if not digits or #digits < 15 then
        return tonumber(digits) or 0
    end
    return native.json_decode((string.gsub(digits, '^%+?(%-?)0*(%d)', '%1%2')), nil, 0)
end

local function scalar_of(node, cfg)
    local text, tag = node.text, node.tag
    if tag == 'binary' then
        return native.new_cdata('varbinary', native.from_base64(text))
    elseif tag == 'bool' then
        return WORDS[text] == true
    elseif tag == 'int' then
        return integer_of(text)
    elseif tag == 'float' then
        return tonumber(text) or 0
    elseif tag == 'str' or node.kind ~= 'plain' then
        return text
    elseif type(WORDS[text]) ~= 'nil' then
        return WORDS[text]
    elseif find(text, '^[-+]?%d+$') then
        return integer_of(text)
    end
    local number = not find(text, '^[-+]?0[bB]') and tonumber(text)
    if number and not is_finite(number) and not cfg.decode_invalid_numbers then
        error(INVALID_NUMBER, 0)
    end
    return number or text
end

local function value_of(nodes, cfg)
    local position, anchors = 0, {}
    local function read()
        position = position + 1
        local node = nodes[position]
        if node.kind == 'alias' then
            local value = anchors[node.anchor]
            return (value or error('invalid reference: ' .. node.anchor, 0))[1]
        end
        local value = node.text and scalar_of(node, cfg)
        if not node.text then
            value = setmetatable({}, cfg.decode_save_metatables and runtime[node.kind == 'mapping' and 'map_mt' or 'array_mt'] or nil)
        end
        if node.anchor then
            anchors[node.anchor] = {value}
        end
        if not node.text then
            local last = node.kind .. '_end'
            while nodes[position + 1].kind ~= last do
                local key = #value + 1
                if node.kind == 'mapping' then
                    key = read()
                end
                rawset(value, key, read())
            end
            position = position + 1
        end
        return value
    end
    return read()
end

return import('serializer').new(function(yaml)
    function yaml.encode(...)
        local value, options = ...
        if select('#', ...) == 0 or options ~= nil and type(options) ~= 'table' then
            error(ENCODE_USAGE, 2)
        elseif options == nil or options.tag_handle == nil and options.tag_prefix == nil then
            return native.yaml_emit(nodes_of(value, yaml.cfg))
        elseif type(options.tag_handle) ~= 'string' or type(options.tag_prefix) ~= 'string' then
            error(ENCODE_USAGE, 2)
        end
        local is_done, text = pcall(native.yaml_emit, nodes_of(value, yaml.cfg), {options.tag_handle, options.tag_prefix})
        if not is_done then
            return nil, text
        end
        return text
    end

    function yaml.decode(text, options)
        if type(text) ~= 'string' and type(text) ~= 'number' or options ~= nil and type(options) ~= 'table' then
            error('Usage: yaml.decode(document, [{tag_only = boolean}])', 2)
        elseif options ~= nil and options.tag_only then
            local tags = native.yaml_tags(tostring(text))
            if #tags > 1 then
                return nil, 'can not decode multiple tags'
            end
            return unpack(tags[1] or {}, 1, tags[1] and 2 or 1)
        end
        local documents = native.yaml_parse(tostring(text))
        for position, nodes in ipairs(documents) do
            documents[position] = value_of(nodes, yaml.cfg)
        end
        return unpack(documents)
    end
end)
