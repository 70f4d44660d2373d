-- Transactions, their savepoints, and the triggers of their end.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local arguments = import('box/arguments')
local triggers = import('triggers')
local begin, commit, rollback = native.begin, native.commit, native.rollback

local OPTIONS = {timeout = 'number', txn_isolation = 'string, number', is_sync = 'boolean'}

local transaction = {is_in_txn = native.is_in_txn}

-- This has the triggers of each transaction that has any, by the id of its observer.
local observed = {}

-- `changes` has the old tuple, the new one and the space of each statement.
local function statements_of(changes)
    local function step(_, number)
        local last = 3 * number + 3
        if changes[last] then
            return number + 1, changes[last - 2], changes[last - 1], changes[last]
        end
    end
    return function() return step, changes, 0 end
end

-- What a transaction has done stands, so a trigger's error is only logged.
local function run_triggers(list, event, statements)
    for _, trigger in ipairs(list.functions) do
        local is_done, failure = xpcall(trigger, debug.traceback, statements)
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
            run_triggers(lists[event], event, statements_of(changes))
        end
    end
end
runtime.hook('transactions_ended', run_endings)

for _, event in ipairs({'on_commit', 'on_rollback'}) do
    transaction[event] = function(...)
        if not native.is_in_txn() then
            errors.illegal(('Usage inside a transaction: box.%s([function | nil, [function | nil]])'):format(event))
        end
        local id = native.observe()
        observed[id] = observed[id] or {}
        observed[id][event] = observed[id][event] or triggers.new()
        return observed[id][event]:set(...)
    end
end

function transaction.begin(options)
    options = options ~= nil and arguments.options(options, OPTIONS)
    if options and options.timeout and options.timeout <= 0 then
        errors.illegal('timeout must be a number greater than 0')
    end
    if options and (options.txn_isolation == 'linearizable' or options.txn_isolation == 4) and not native.is_in_txn() then
        native.linearize()
    end
    begin(options and options.is_sync)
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
        native.rollback_to(savepoint.id)
    else
        errors.illegal('Usage: box.rollback_to_savepoint(savepoint)')
    end
end

return transaction
