-- Users, roles and their rights.

local native, import = ...
local errors = import('box/error')
local arguments = import('box/arguments')
local system = import('box/system')
local objects = import('box/objects')
local codes = errors.codes

local NAMES = {
    'read', 'write', 'execute', 'session', 'usage', 'create', 'drop', 'alter', 'reference', 'trigger', 'insert', 'update', 'delete',
}
local BITS = {}
for position, name in ipairs(NAMES) do
    BITS[name] = bit.lshift(1, position - 1)
end
local LAST_SYSTEM_USER = 31

-- A list with an unknown word gives 0.
local function bits_of(list)
    local bits = 0
    for name in list:lower():gmatch('[^%s,]+') do
        if not BITS[name] then
            return 0
        end
        bits = bit.bor(bits, BITS[name])
    end
    return bits
end

local function names_of(bits)
    local names = {}
    for _, name in ipairs(NAMES) do
        names[#names + 1] = bit.band(bits, BITS[name]) ~= 0 and name or nil
    end
    return table.concat(names, ',')
end

-- These are the rights that make sense on each kind of object.
local ALLOWED = {
    universe = bits_of(table.concat(NAMES, ',')),
    space = bits_of('read,write,usage,create,drop,alter,reference,trigger,insert,update,delete'),
    sequence = bits_of('read,write,usage,create,drop,alter'),
    ['function'] = bits_of('execute,usage,create,drop'),
    role = bits_of('execute,usage,create,drop'),
    user = bits_of('create,drop,alter'),
    lua_call = bits_of('execute,usage'),
    lua_eval = bits_of('execute,usage'),
    sql = bits_of('execute,usage'),
}

local function find(key, kind)
    local row = system.find(system.vuser, key)
    return row and (kind == nil or row[4] == kind) and row or nil
end

local function id_of(key, kind)
    return (find(key, kind) or errors.raise(kind == 'role' and codes.NO_SUCH_ROLE or codes.NO_SUCH_USER, key))[1]
end

local HOLDERS = {
    space = {objects.spaces, codes.NO_SUCH_SPACE},
    ['function'] = {objects.functions, codes.NO_SUCH_FUNCTION},
    sequence = {objects.sequences, codes.NO_SUCH_SEQUENCE},
}

-- An empty name stands for every object of the kind.
local function object_id(kind, name)
    if not ALLOWED[kind] then
        errors.raise(codes.UNKNOWN_SCHEMA_OBJECT, kind)
    elseif kind == 'universe' or kind == 'lua_eval' or kind == 'sql' then
        return 0
    elseif name == nil or name == '' then
        return ''
    elseif HOLDERS[kind] then
        local members, code = unpack(HOLDERS[kind])
        return (members[name] or errors.raise(code, name)).id
    end
    return kind == 'lua_call' and name or id_of(name, kind)
end

local function object_name(kind, id)
    local row = (kind == 'user' or kind == 'role') and find(id)
    local object = HOLDERS[kind] and HOLDERS[kind][1][id]
    return row and row[3] or object and object.name or kind == 'lua_call' and id or ''
end

-- Gives the key of the row in _priv, the bits that are asked for, and the words for an error. A lone name is a role.
local function parse(grantee, rights, kind, name)
    if kind == nil then
        rights, kind, name = 'execute', 'role', rights
    end
    local id, bits = object_id(kind, name), type(rights) == 'number' and rights or bits_of(tostring(rights))
    if bits == 0 or bit.band(bits, ALLOWED[kind]) ~= bits and type(rights) ~= 'number' then
        errors.raise(codes.UNSUPPORTED_PRIV, kind, rights)
    end
    local quoted = name ~= nil and name ~= '' and kind ~= 'universe' and (" '%s'"):format(name) or ''
    return {grantee, kind, id}, bits, {rights, kind, quoted, role = kind == 'role' and id ~= '' and name}
end

local function held(key)
    local row = system.vpriv:get(key)
    return row and row[5] or 0
end

-- A row may record which of its bits the option credentials has given. This keeps that record true.
local function origins_of(row, given, left)
    local origins = row and row[6] and row[6].origins
    if origins then
        origins[''] = bit.bor(origins[''] or 0, given)
        for origin, bits in pairs(origins) do
            origins[origin] = bit.band(bits, left) % 2 ^ 32
        end
        return {origins = origins}
    end
end

local function grant(who, grantee, rights, kind, name, options)
    options = options or {}
    local key, bits, words = parse(grantee, rights, kind, name)
    local before = held(key)
    if bit.band(before, bits) ~= bit.tobit(bits) then
        local grantor = options.grantor and id_of(options.grantor, 'user') or system.euid()
        local all = bit.bor(before, bits) % 2 ^ 32
        system.priv:replace({grantor, grantee, key[2], key[3], all, origins_of(system.vpriv:get(key), bits, all) or nil})
    elseif not options.if_not_exists and words.role then
        errors.raise(codes.ROLE_GRANTED, who, words.role)
    elseif not options.if_not_exists then
        errors.raise(codes.PRIV_GRANTED, who, words[1], words[2] .. words[3])
    end
end

local function revoke(who, grantee, rights, kind, name, options)
    options = options or {}
    local key, bits, words = parse(grantee, rights, kind, name)
    local row = system.vpriv:get(key)
    local left = row and bit.band(row[5], bit.bnot(bits)) % 2 ^ 32
    if left == 0 then
        system.priv:delete(key)
    elseif row and left ~= row[5] then
        system.priv:replace({row[1], grantee, key[2], key[3], left, origins_of(row, 0, left) or nil})
    elseif not options.if_exists and words.role then
        errors.raise(codes.ROLE_NOT_GRANTED, who, words.role)
    elseif not options.if_exists then
        errors.raise(codes.PRIV_NOT_GRANTED, who, words[1], words[2], name or '')
    end
end

local function info(id)
    local lines = {}
    for position, row in ipairs(system.vpriv:select({id})) do
        lines[position] = {names_of(row[5]), row[3], object_name(row[3], row[4])}
    end
    return lines
end

-- Whatever it owns goes with it.
local function drop(id, kind)
    system.atomically(function()
        for _, owned in ipairs({{'vspace', 'box/space_def'}, {'vfunc', 'box/func'}, {'vsequence', 'box/sequence'}}) do
            for _, row in ipairs(system[owned[1]].index.owner:select({id})) do
                import(owned[2]).drop(row[1])
            end
        end
        system.as_admin(function()
            system.revoke_all(kind, id)
            for _, index in ipairs({system.priv.index.primary, system.priv.index.owner}) do
                for _, row in ipairs(index:select({id})) do
                    system.priv:delete({row[2], row[3], row[4]})
                end
            end
        end)
        system.user:delete({id})
    end)
end

local function insert(name, kind, password)
    local id = system.as_admin(function() return system.next_id(system.user, LAST_SYSTEM_USER + 1) end)
    local login = system.map({['chap-sha1'] = password and native.password_hash(password)})
    system.user:insert(system.fitted(system.user, {id, system.euid(), name, kind, login, {}, os.time()}))
    return id
end

local function module_for(kind)
    local module = {}

    function module.exists(key)
        return find(key, kind) ~= nil
    end

    function module.grant(key, rights, object_kind, ...)
        local is_for_login = object_kind and type(rights) == 'string' and bit.band(bits_of(rights), BITS.session + BITS.usage) ~= 0
        if kind == 'role' and is_for_login then
            errors.raise(codes.GRANT, 'system privilege can not be granted to role')
        end
        grant(key, id_of(key, kind), rights, object_kind, ...)
    end

    function module.revoke(key, ...)
        revoke(key, id_of(key, kind), ...)
    end

    function module.info(key)
        return info(key == nil and kind == 'user' and system.euid() or id_of(key, kind))
    end

    function module.drop(key, options)
        if arguments.options(options, {if_exists = 'boolean'}).if_exists and not find(key, kind) then
            return
        end
        local id = id_of(key, kind)
        if id <= LAST_SYSTEM_USER then
            errors.raise(codes.DROP_USER, key, 'the user or the role is a system')
        elseif id == system.euid() or id == native.session_user(false)[1] then
            errors.raise(codes.DROP_USER, key, 'the user is active in the current session')
        end
        drop(id, kind)
    end

    return module
end

local user, role = module_for('user'), module_for('role')
user.password = native.password_hash

function user.create(name, options)
    options = arguments.options(options, {password = 'string', if_not_exists = 'boolean'})
    if find(arguments.check(name, 'name', 'string')) then
        return errors.raise_unless(options.if_not_exists, codes.USER_EXISTS, name)
    end
    system.atomically(function()
        local id, grantor = insert(name, 'user', options.password), system.euid()
        system.priv:insert({grantor, id, 'role', system.PUBLIC, BITS.execute})
        system.priv:insert({grantor, id, 'user', id, BITS.alter})
        system.as_admin(function() system.priv:insert({system.ADMIN, id, 'universe', 0, BITS.session + BITS.usage}) end)
    end)
end

function user.passwd(name, password)
    if name == nil then
        errors.illegal('Usage: box.schema.user.passwd([user,] password)')
    end
    local id = password == nil and native.session_user(false)[1] or id_of(name, 'user')
    if id == 0 then
        errors.raise(codes.GUEST_USER_PASSWORD)
    end
    local function change()
        system.user:update({id}, {{'=', 5, {['chap-sha1'] = native.password_hash(password or name)}}})
    end
    if password == nil then
        return system.as_admin(change)
    end
    change()
end

function user.enable(key)
    user.grant(key, 'session,usage', 'universe', nil, {if_not_exists = true})
end

function user.disable(key)
    user.revoke(key, 'session,usage', 'universe', nil, {if_exists = true})
end

function role.create(name, options)
    options = arguments.options(options, {if_not_exists = 'boolean'})
    if find(arguments.check(name, 'name', 'string')) then
        return errors.raise_unless(options.if_not_exists, codes.ROLE_EXISTS, name)
    end
    insert(name, 'role')
end

local privileges = {ALL = 2 ^ 32 - 1}
for letter, name in pairs({R = 'read', W = 'write', X = 'execute', S = 'session', U = 'usage', C = 'create', D = 'drop', A = 'alter'}) do
    privileges[letter] = BITS[name]
end

return {user = user, role = role, privileges = privileges}
