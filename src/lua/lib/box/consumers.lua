-- box.space._gc_consumers, where the schema has no such space. The node keeps its followers' positions in a file.

local _, import = ...
local runtime = import('runtime')

local consumers = {name = '_gc_consumers'}

function consumers.select(_, key)
    local wanted, rows = type(key) == 'table' and key[1] or type(key) == 'string' and key, {}
    for _, consumer in ipairs(runtime.globals.box.info.gc.consumers) do
        local uuid = consumer.name:match('%S+$')
        if not wanted or uuid == wanted then
            table.insert(rows, runtime.globals.box.tuple.new({uuid, setmetatable(consumer.vclock, runtime.map_mt)}))
        end
    end
    return rows
end

function consumers:get(key)
    return self:select(key)[1]
end

-- No xlog is kept for the follower until it subscribes again.
function consumers:delete(key)
    local row = self:get(key)
    import('box/ctl').built_in('box.ctl.forget_follower')(type(key) == 'table' and key[1] or key)
    return row
end

return consumers
