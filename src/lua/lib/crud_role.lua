-- The roles `roles.crud-router` and `roles.crud-storage`. Every router and every storage serves crud as it is.

local function nothing() end

return {validate = nothing, apply = nothing, stop = nothing}
