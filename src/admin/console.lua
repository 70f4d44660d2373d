-- Runs one statement of `lycosa console`. It gives nothing if the statement may go on and is unfinished.

local statement, may_go_on = ...
if may_go_on and not statement:find('^%s*\\') and not loadstring('return ' .. statement) then
    local _, problem = loadstring(statement)
    if problem and problem:find("'<eof>'$") then
        return
    end
end
return require('console').eval(statement)
