-- Starts the stopped links of a Tarantool again, which takes a change of its list.
for _, member in pairs(box.info.replication) do
    if member.upstream and member.upstream.status == 'stopped' then
        local list = box.cfg.replication
        box.cfg({ replication = {} })
        -- This may wait for a peer that is down.
        require('fiber').create(function() box.cfg({ replication = list }) end)
        return
    end
end
