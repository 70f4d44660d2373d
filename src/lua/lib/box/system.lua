-- What every definition needs: the system spaces, new ids, and changing several rows at once.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local spaces = import('box/objects').spaces

local system = {ADMIN = 1, PUBLIC = 2}

-- Each of the other members is the system space of that name, less its underscore.
setmetatable(system, {__index = function(_, name) return spaces['_' .. name] end})

function system.map(fields)
    return setmetatable(fields, runtime.map_mt)
end

function system.euid()
    return native.session_user(true)[1]
end

-- Gives the row of this name or id, in a space that has both.
function system.find(space, key)
    return type(key) == 'string' and space.index.name:get(key) or type(key) == 'number' and key >= 0 and space:get(key) or nil
end

-- Gives the next id from `first` on, below `limit`. Several masters never choose the same one.
function system.next_id(space, first, limit)
    local MEMBERS = 32
    local last, master = space.index[0]:select(limit, {iterator = 'LT', limit = 1})[1], native.id_among_masters()
    local id = math.max(first, last and last[1] + 1 or first)
    return master and id + (master - id) % MEMBERS or id
end

-- Cuts a row to the format that this schema has for it, since releases have added fields.
function system.fitted(space, row)
    return {unpack(row, 1, math.min(#row, #native.format_names(import('box/objects').formats[space])))}
end

-- Runs `work` as one transaction, or as one statement of the transaction that is open.
function system.atomically(work)
    local transaction = import('box/transaction')
    if not native.is_in_txn() then
        return transaction.atomic(work)
    end
    local savepoint = transaction.savepoint()
    local is_done, failure = pcall(work)
    if not is_done then
        transaction.rollback_to_savepoint(savepoint)
        error(failure, 0)
    end
end

-- Some rights can be given only in the name of admin. In a sandbox, the user must have every right for that.
function system.as_admin(work)
    if runtime.is_trusted then
        return native.su(system.ADMIN, work)
    end
    return work()
end

function system.revoke_all(kind, id)
    for _, row in ipairs(system.vpriv.index.object:select({kind, id})) do
        system.priv:delete({row[2], kind, id})
    end
end

function system.collation_id(collation, place)
    local row = system.find(system.vcollation or system.collation, collation)
    return row and row[1] or errors.illegal(("%s: collation was not found by name '%s'"):format(place, collation))
end

function system.function_id(name, place)
    local found = import('box/objects').functions[name]
    return found and found.id or errors.illegal(("%sfunction was not found by name '%s'"):format(place, name))
end

return system
