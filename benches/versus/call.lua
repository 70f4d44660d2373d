-- Reads two rows and writes two in one transaction, and returns the first as it is then.
function bench_call(first, second, version)
    local space = box.space.bench
    box.begin()
    local giver, taker = space:get(first), space:get(second)
    space:update(second, {{'=', 2, math.max(giver[2], taker[2])}})
    local written = space:update(first, {{'=', 2, version}})
    box.commit()
    return written
end
