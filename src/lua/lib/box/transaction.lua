-- Transactions, their savepoints, and the triggers of their end.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local arguments = import('box/arguments')
local triggers = import('triggers')
local begin, commit, rollback = native.begin, native.commit, native.rollback

local OPTIONS = {timeout = 'any', txn_isolation = 'any', is_sync = 'boolean'}
local LEVELS = {
    default = 0, ['read-committed'] = 1, ['read-confirmed'] = 2, ['best-effort'] = 3, linearizable = 4,
    DEFAULT = 0, READ_COMMITTED = 1, READ_CONFIRMED = 2, BEST_EFFORT = 3, LINEARIZABLE = 4,
}

local transaction = {is_in_txn = native.is_in_txn, txn_isolation_level = LEVELS}

-- This has the triggers of each transaction that has any, by the id of its observer.
local observed = {}

-- Gives the place of the item that comes as `number` of `count`. A rollback goes through everything from the newest on.
local function place_of(number, count, is_committed)
    return is_committed and number or count + 1 - number
end

-- `changes` has the old tuple, the new one and the space of each statement.
local function statements_of(changes, is_committed)
    local count = table.maxn(changes) / 3
    local function step(_, given)
        if given < count then
            local last = 3 * place_of(given + 1, count, is_committed)
            return given + 1, changes[last - 2], changes[last - 1], changes[last]
        end
    end
    return function() return step, changes, 0 end
end

-- What a transaction has done stands, so a trigger's error is only logged.
local function run_triggers(newest_first, callers, event, changes)
    local is_committed = event == 'on_commit'
    local statements = statements_of(changes, is_committed)
    for number = #newest_first, 1, -1 do
        local trigger = newest_first[place_of(number, #newest_first, is_committed)]
        local is_done, failure = xpcall(callers[trigger], debug.traceback, trigger, statements)
        if not is_done then
            native.log(2, ('an %s trigger has failed: %s'):format(event, failure))
        end
    end
end

local function run_endings()
    for id, is_committed, changes in native.next_ending do
        local event, lists = is_committed and 'on_commit' or 'on_rollback', observed[id]
        observed[id] = nil
        if lists and lists[event] then
            run_triggers(lists[event].functions, lists.callers, event, changes)
        end
    end
end
runtime.hook('transactions_ended', run_endings)

for _, event in ipairs({'on_commit', 'on_rollback'}) do
    transaction[event] = function(...)
        if not native.is_in_txn() then
            errors.illegal(('Usage inside a transaction: box.%s([new_function | nil, [old_function | nil], [name | nil]])'):format(event))
        end
        local id = native.observe()
        local lists = observed[id] or {callers = {}}
        observed[id], lists[event] = lists, lists[event] or triggers.new()
        local result = lists[event]:set(...)
        if select('#', ...) > 0 and triggers.is_callable(result) then
            lists.callers[result] = triggers.caller()
        end
        return result
    end
end

function transaction.txn_id()
    return native.is_in_txn() and native.observe() or nil
end

local function level_of(isolation)
    local level = LEVELS[isolation] or isolation
    if type(level) ~= 'number' or level < LEVELS.DEFAULT or level > LEVELS.LINEARIZABLE then
        errors.illegal('txn_isolation must be one of box.txn_isolation_level (keys or values)')
    end
    return level
end

function transaction.begin(options)
    if options == nil then
        return begin(false)
    end
    options = arguments.options(options, OPTIONS)
    if options.timeout and (type(options.timeout) ~= 'number' or options.timeout <= 0) then
        errors.illegal('timeout must be a number greater than 0')
    end
    if level_of(options.txn_isolation or LEVELS.DEFAULT) == LEVELS.LINEARIZABLE and not native.is_in_txn() then
        native.linearize()
    end
    begin(options.is_sync)
end

function transaction.commit(options)
    if commit(options ~= nil and arguments.options(options, OPTIONS).is_sync) then
        run_endings()
    end
end

function transaction.rollback()
    if rollback() then
        run_endings()
    end
end

local function conclude(is_done, ...)
    if not is_done then
        transaction.rollback()
        error((...), 0)
    end
    transaction.commit()
    return ...
end

function transaction.atomic(first, ...)
    local has_options = type(first) == 'table' and not triggers.is_callable(first)
    if has_options then
        transaction.begin(first)
        return conclude(pcall(...))
    end
    begin(false)
    return conclude(pcall(first, ...))
end

function transaction.savepoint(name)
    return {id = native.savepoint(name ~= nil and tostring(name) or nil), name = name}
end

function transaction.rollback_to_savepoint(savepoint)
    if type(savepoint) == 'string' then
        native.rollback_to(nil, savepoint)
    elseif type(savepoint) == 'table' and type(savepoint.id) == 'number' then
        errors.raise_unless(native.is_in_txn(), errors.codes.NO_SUCH_SAVEPOINT)
        native.rollback_to(savepoint.id)
    else
        errors.illegal('Usage: box.rollback_to_savepoint(savepoint)')
    end
end

return transaction
